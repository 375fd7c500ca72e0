import { Widget } from '@lumino/widgets';
import type { Block, ExportFormat, KernelState, ProfileEntry } from '../protocol';
import { button, fill, h, keepingFocus } from '../ui/dom';
import { exportMenu, HistoryList } from '../ui/history';
import { Tabs } from '../ui/tabs';
import { ThreadControls } from '../ui/threads';
import { explain } from './explain';
import type { KernelLink } from './link';
import { PageStack } from './pages';
import type { Preferences } from './preferences';
import { download, type NotebookHost, reportFailure } from './host';

/** What the explorer shows: a notebook's kernel, or the kernel that has read one file. */
export interface Subject {
  link: KernelLink;
  notebook?: NotebookHost;
  /** Shown in place of a file's views while they are not there. */
  placeholder?: () => [title: string, advice: string];
}

interface Selection {
  generation: number;
  newest: number;
  profile: number;
  tab: string;
  choice: number | null;
  pair: [number, number] | null;
}

/** The panel's content: a profile's views, the history, and the thread controls. */
export class Explorer extends Widget {
  /** If set, the header offers to open the same content in the main area. */
  onExpand: (() => void) | null = null;

  private readonly header = h('div', { class: 'dlprof-header' });
  private readonly tabs = new Tabs((tab) => this.select({ tab, choice: null }));
  private readonly pages = new PageStack();
  private readonly footer = h('div', { class: 'dlprof-footer' });
  private readonly reruns = h('div', { class: 'dlprof-reruns' });
  private readonly selections = new WeakMap<KernelLink, Selection>();
  private readonly history = new HistoryList({
    show: ({ id }) => this.select({ profile: id, tab: 'overview', choice: null }),
    compare: (a, b) => this.select({ pair: [a, b], tab: 'compare' }),
    rename: ({ id }, name) =>
      reportFailure(this.subject?.link.request({ type: 'rename', profile: id, name })),
    export: (entry, format) => this.export(entry, format),
    goToCell: (cell) => this.subject?.notebook?.reveal(cell),
  });
  private subject: Subject | null = null;
  private threads: ThreadControls | null = null;
  private drawn = { pages: '', header: '', message: '', reruns: '' };

  constructor(private readonly preferences: Preferences) {
    super();
    this.addClass('dlprof');
    this.node.append(this.header, this.tabs.node, this.pages.node, this.footer);
    preferences.changed.connect(this.redraw);
  }

  setSubject(subject: Subject | null): void {
    if (subject?.link === this.subject?.link) {
      return;
    }
    this.subject?.link.changed.disconnect(this.redraw);
    this.subject?.link.watch(this, false);
    this.subject = subject;
    this.threads = null;
    this.drawn = { pages: '', header: '', message: '', reruns: '' };
    subject?.link.changed.connect(this.redraw);
    this.redraw();
  }

  override dispose(): void {
    this.preferences.changed.disconnect(this.redraw);
    this.setSubject(null);
    this.pages.clear();
    super.dispose();
  }

  readonly redraw = (): void => {
    const subject = this.subject;
    subject?.link.watch(this, this.isVisible);
    if (!this.isVisible) {
      return;
    }
    const state = subject?.link.state;
    const selection = subject && state && this.selectionIn(subject.link, state);
    const entry = state?.profiles.find(({ id }) => id === selection?.profile);
    this.header.hidden = this.tabs.node.hidden = !entry;
    this.footer.hidden = !(state && subject?.notebook);
    if (subject && state && selection && entry) {
      this.drawHeader(subject, state, entry);
      this.drawBody(subject, state, selection, entry);
    } else {
      this.drawMessage(subject);
    }
    if (subject?.notebook && state) {
      this.drawFooter(subject.link, subject.notebook, state, entry);
    } else {
      this.threads = null;
    }
  };

  protected override onAfterAttach(): void {
    this.redraw();
  }

  protected override onAfterShow(): void {
    this.redraw();
  }

  protected override onAfterHide(): void {
    this.redraw();
  }

  private select(change: Partial<Selection>): void {
    Object.assign((this.subject && this.selections.get(this.subject.link)) ?? {}, change);
    this.redraw();
  }

  /** The link's selection, brought up to date with the kernel's history. */
  private selectionIn(link: KernelLink, { profiles }: KernelState): Selection {
    const { generation } = link;
    let selection = this.selections.get(link);
    if (selection?.generation !== generation) {
      selection = { generation, newest: 0, profile: 0, tab: 'overview', choice: null, pair: null };
      this.selections.set(link, selection);
    }
    const exists = (wanted: number) => profiles.some(({ id }) => id === wanted);
    const newest = profiles.at(-1)?.id ?? 0;
    const follows = newest !== selection.newest && this.preferences.values.followNewest;
    if (follows || !exists(selection.profile)) {
      const tab = selection.tab === 'compare' ? 'overview' : selection.tab;
      Object.assign(selection, { profile: newest, tab, choice: null });
    }
    selection.newest = newest;
    selection.pair = selection.pair?.every(exists) ? selection.pair : null;
    return selection;
  }

  /** Runs `draw` only if `content` differs from last time, so open menus and focus survive. */
  private ifChanged(part: keyof typeof this.drawn, content: unknown, draw: () => void): void {
    const text = JSON.stringify(content);
    if (this.drawn[part] !== text) {
      this.drawn[part] = text;
      keepingFocus(this.node, draw);
    }
  }

  private drawHeader({ notebook }: Subject, state: KernelState, entry: ProfileEntry): void {
    this.ifChanged('header', [state.profiles, entry.id], () => {
      const picker = h(
        'select',
        {
          'aria-label': 'Profile',
          'data-key': 'profile',
          onchange: () => this.select({ profile: Number(picker.value), choice: null }),
        },
        ...[...state.profiles]
          .reverse()
          .map(({ id, name }) => h('option', { value: id, selected: id === entry.id }, name)),
      );
      fill(
        this.header,
        notebook ? picker : h('h3', {}, entry.name),
        exportMenu(entry, (...choice) => this.export(...choice)),
        this.onExpand &&
          button('⤢', this.onExpand, {
            title: 'Open in the main area',
            'aria-label': 'Open in the main area',
          }),
      );
    });
  }

  private drawBody(subject: Subject, state: KernelState, at: Selection, entry: ProfileEntry): void {
    const { link } = subject;
    const { dark, tableRows } = this.preferences.values;
    const tabs = [...entry.views];
    if (subject.notebook) {
      tabs.push(['history', 'History']);
    }
    if (at.pair) {
      tabs.push(['compare', 'Compare']);
    }
    const tab = tabs.some(([id]) => id === at.tab) ? at.tab : 'overview';
    this.tabs.show(tabs, tab);
    this.pages.node.setAttribute('aria-label', tabs.find(([id]) => id === tab)?.[1] ?? '');
    this.drawn.message = '';
    const names = at.pair && state.profiles.map(({ name }) => name);
    this.ifChanged('pages', [link.generation, entry.id, dark, tableRows, at.pair, names], () =>
      this.pages.clear(),
    );
    if (tab === 'history') {
      this.history.show(state.profiles);
      this.pages.showElement(this.history.node);
      return;
    }
    const { pair, choice } = at;
    const blocks = async () =>
      tab === 'compare' && pair
        ? ((await link.request({ type: 'compare', a: pair[0], b: pair[1], dark })).value as Block[])
        : link.view(entry.id, tab, choice);
    const onChoice = (chosen: number) => this.select({ choice: chosen });
    void this.pages
      .show(`${this.drawn.pages} ${tab} ${choice}`, async () => {
        const [content, bokeh] = await Promise.all([blocks(), link.bokeh()]);
        return [content, { bokeh, tableRows, onChoice }];
      })
      .then((drew) => (drew ? this.prefetch(link, entry) : undefined));
  }

  /** One at a time, so that a cell run meanwhile waits for one view at most. */
  private async prefetch(link: KernelLink, entry: ProfileEntry): Promise<void> {
    const { generation } = link;
    for (const [view] of entry.views) {
      const stillShown = this.subject?.link === link && link.generation === generation;
      if (this.isVisible && stillShown && this.selections.get(link)?.profile === entry.id) {
        await link.view(entry.id, view).catch(() => undefined);
      }
    }
  }

  private drawMessage(subject: Subject | null): void {
    const link = subject?.link;
    const ready = link?.status === 'ready';
    const [title, advice] = !link
      ? ['No notebook', 'Open a notebook to profile its cells.']
      : !ready
        ? explain(link)
        : (subject.placeholder?.() ?? [
            'No profile yet',
            'Run %load_ext dlprof_jupyter and put %%dlprof at the top of a cell, or select a cell ' +
              'and press this button.',
          ]);
    const { notebook } = subject ?? {};
    this.ifChanged('message', [title, advice], () => {
      this.pages.clear();
      this.pages.showElement(
        h(
          'div',
          { class: 'dlprof-empty', role: 'status' },
          h('h3', {}, title),
          h('p', {}, advice),
          ready && notebook && button('Profile this cell', () => notebook.profile(null)),
          (link?.status === 'missing' || link?.status === 'failed') &&
            button('Try again', () => void link.connect()),
        ),
      );
    });
  }

  private drawFooter(
    link: KernelLink,
    notebook: NotebookHost,
    state: KernelState,
    entry: ProfileEntry | undefined,
  ): void {
    if (!this.threads) {
      this.threads = new ThreadControls({
        change: async (change) =>
          (await link.request({ type: 'threads', ...change })).value as number,
        restartWith: (change) => notebook.restartWith(change),
      });
      fill(this.footer, this.threads.node, this.reruns);
    }
    this.threads.show(state.threads);
    const cell = entry?.cell;
    const runs = state.profiles.filter((run) => cell && run.cell === cell && run.id <= entry.id);
    const [now, before] = runs.reverse() as (ProfileEntry | undefined)[];
    this.ifChanged('reruns', [now, before], () =>
      fill(
        this.reruns,
        before && h('p', { class: 'dlprof-note' }, `Before: ${before.summary}`),
        before && h('p', {}, `This run: ${now?.summary}`),
        cell && button('Re-run this cell', () => notebook.profile(cell), { 'data-key': 'rerun' }),
        now &&
          before &&
          button('Compare runs', () => this.select({ pair: [before.id, now.id], tab: 'compare' })),
      ),
    );
  }

  private export({ id }: ProfileEntry, format: ExportFormat): void {
    const asked = this.subject?.link.request({ type: 'export', profile: id, format });
    reportFailure(asked?.then(({ value, buffer }) => download(String(value), buffer)));
  }
}
