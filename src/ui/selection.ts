import type { KernelState } from '../protocol';

/** What the user is looking at, and the news that they have already been shown. */
export interface Selection {
  profile: number;
  tab: string;
  choice: number | null;
  pair: [number, number] | null;
  /** Ticked in the history. */
  picked: number[];
  newestProfile: number;
  newestReport: number;
}

const newestReportIn = ({ reports }: KernelState) =>
  reports
    .filter(({ quiet }) => !quiet)
    .sort((a, b) => a.revision - b.revision)
    .at(-1);

export function firstSelection(state: KernelState): Selection {
  // Reports from before the panel looked are not news, unless there is nothing else to show.
  const newestReport = state.profiles.length ? (newestReportIn(state)?.revision ?? 0) : 0;
  const nothing = { choice: null, pair: null, picked: [] };
  return { profile: 0, tab: 'overview', ...nothing, newestProfile: 0, newestReport };
}

/** Brings a selection up to date with the kernel's profiles and reports. */
export function follow(selection: Selection, state: KernelState, followNewest: boolean): void {
  const exists = (wanted: number) => state.profiles.some(({ id }) => id === wanted);
  const newest = state.profiles.at(-1)?.id ?? 0;
  const follows = newest !== selection.newestProfile && followNewest;
  if (newest && (follows || !exists(selection.profile))) {
    const elsewhere = ['compare', ...state.reports.map(({ kind }) => kind)].includes(selection.tab);
    const tab = elsewhere ? 'overview' : selection.tab;
    Object.assign(selection, { profile: newest, tab, choice: null });
  }
  selection.newestProfile = newest;
  selection.pair = selection.pair?.every(exists) ? selection.pair : null;
  selection.picked = selection.picked.filter(exists);
  const report = newestReportIn(state);
  if (report && report.revision > selection.newestReport) {
    Object.assign(selection, { tab: report.kind, choice: null, newestReport: report.revision });
  }
}

/** One explorer's selection in each kernel. They last as long as the browser's tab. */
export class Selections {
  private readonly known = new Map<string, Selection>();

  constructor(private readonly place: string) {}

  of(state: KernelState): Selection {
    const saved = () => sessionStorage.getItem(this.keyOf(state)) ?? '{}';
    const selection = this.known.get(state.token) ?? {
      ...firstSelection(state),
      ...(JSON.parse(saved()) as Partial<Selection>),
    };
    this.known.set(state.token, selection);
    return selection;
  }

  save(state: KernelState): void {
    sessionStorage.setItem(this.keyOf(state), JSON.stringify(this.of(state)));
  }

  private keyOf({ token }: KernelState): string {
    return `dlprof-jupyter ${this.place} ${token}`;
  }
}
