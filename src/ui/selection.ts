import type { KernelState } from '../protocol';

/** What the user is looking at, and the news that they have already been shown. */
export interface Selection {
  profile: number;
  tab: string;
  choice: number | null;
  pair: [number, number] | null;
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
  return { profile: 0, tab: 'overview', choice: null, pair: null, newestProfile: 0, newestReport };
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
  const report = newestReportIn(state);
  if (report && report.revision > selection.newestReport) {
    Object.assign(selection, { tab: report.kind, choice: null, newestReport: report.revision });
  }
}
