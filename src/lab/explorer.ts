import { Widget } from '@lumino/widgets';
import type { Block, ExportFormat, KernelState, ProfileEntry } from '../protocol';
import { lastLineOf } from '../ui/controls';
import { button, fill, h, keepingFocus } from '../ui/dom';
import { exportMenu, HistoryList } from '../ui/history';
import type { PageOptions } from '../ui/page';
import { firstSelection, follow, type Selection } from '../ui/selection';
import { Tabs } from '../ui/tabs';
import { explain } from './explain';
import { Footer } from './footer';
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
  /** For a file, which has no toolbar to do it from. */
  selectKernel?: () => void;
}

/** The panel's content: a profile's views, the reports, the history, and the thread controls. */
export class Explorer extends Widget {
  /** If set, the header offers to open the same content in the main area. */
  onExpand: (() => void) | null = null;

  private readonly header = h('div', { class: 'dlprof-header' });
  private readonly tabs = new Tabs((tab) => this.select({ tab, choice: null }));
  private readonly pages = new PageStack();
  private readonly footerNode = h('div', { class: 'dlprof-footer' });
  private readonly selections = new WeakMap<KernelLink, Selection & { generation: number }>();
  private readonly history = new HistoryList({
    show: ({ id }) => this.select({ profile: id, tab: 'overview', choice: null }),
    compare: (a, b) => this.compare(a, b),
    rename: ({ id }, name) =>
      reportFailure(this.subject?.link.request({ type: 'rename', profile: id, name })),
    export: (entry, format) => this.export(entry, format),
    goToCell: (cell) => this.subject?.notebook?.reveal(cell),
  });
  private subject: Subject | null = null;
  private footer: Footer | null = null;
  private drawn = { pages: '', header: '', message: '' };

  constructor(private readonly preferences: Preferences) {
    super();
    this.addClass('dlprof');
    this.node.append(this.header, this.tabs.node, this.pages.node, this.footerNode);
    preferences.changed.connect(this.redraw);
  }

  setSubject(subject: Subject | null): void {
    if (subject?.link === this.subject?.link) {
      return;
    }
    this.subject?.link.changed.disconnect(this.redraw);
    this.subject?.link.watch(this, false);
    this.subject = subject;
    this.footer = null;
    this.drawn = { pages: '', header: '', message: '' };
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
    const hasTabs = Boolean(entry ?? state?.reports.length);
    this.header.hidden = !entry;
    this.tabs.node.hidden = !hasTabs;
    this.footerNode.hidden = !(state && subject?.notebook);
    if (subject && state && entry) {
      this.drawHeader(subject, state, entry);
    }
    if (subject && state && selection && hasTabs) {
      this.drawBody(subject, state, selection, entry);
    } else {
      this.drawMessage(subject);
    }
    if (!subject?.notebook || !state) {
      this.footer = null;
      return;
    }
    if (!this.footer) {
      this.footer = new Footer(subject.link, subject.notebook, (a, b) => this.compare(a, b));
      fill(this.footerNode, ...this.footer.nodes);
    }
    this.footer.show(state, entry);
  };

  /** Tunes the shown profile's cell, or else the selected one. */
  tune(): void {
    const { link, notebook } = this.subject ?? {};
    const shown = link && this.selections.get(link)?.profile;
    notebook?.tune(link?.state?.profiles.find(({ id }) => id === shown)?.cell ?? null);
  }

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

  private compare(a: number, b: number): void {
    this.select({ pair: [a, b], tab: 'compare' });
  }

  /** The link's selection, brought up to date. Ids start again with each kernel. */
  private selectionIn(link: KernelLink, state: KernelState): Selection {
    const { generation } = link;
    let selection = this.selections.get(link);
    if (selection?.generation !== generation) {
      selection = { generation, ...firstSelection(state) };
      this.selections.set(link, selection);
    }
    follow(selection, state, this.preferences.values.followNewest);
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

  private drawBody(
    subject: Subject,
    state: KernelState,
    at: Selection,
    entry?: ProfileEntry,
  ): void {
    const { link } = subject;
    const { dark, tableRows } = this.preferences.values;
    const tabs = [...(entry?.views ?? [])];
    state.reports.forEach(({ kind, title }) => tabs.push([kind, title]));
    if (subject.notebook && entry) {
      tabs.push(['history', 'History']);
    }
    if (at.pair) {
      tabs.push(['compare', 'Compare']);
    }
    const [tab, title] = tabs.find(([id]) => id === at.tab) ?? tabs[0];
    this.tabs.show(tabs, tab);
    this.pages.node.setAttribute('aria-label', title);
    this.drawn.message = '';
    const { pair, choice } = at;
    const report = state.reports.find(({ kind }) => kind === tab);
    const names = pair && state.profiles.map(({ name }) => name);
    const ids = tabs.map(([id]) => id);
    const basis = [link.generation, entry?.revision, ids, dark, tableRows, pair, names];
    this.ifChanged('pages', basis, () => this.pages.clear());
    if (tab === 'history') {
      this.history.show(state.profiles);
      this.pages.showElement(this.history.node);
      return;
    }
    const blocks = async () =>
      tab === 'compare' && pair
        ? ((await link.request({ type: 'compare', a: pair[0], b: pair[1], dark })).value as Block[])
        : report
          ? link.report(report, choice)
          : link.view(entry!, tab, choice);
    const options: Omit<PageOptions, 'bokeh'> = {
      tableRows,
      tabs: ids,
      onChoice: (chosen) => this.select({ choice: chosen }),
      onLink: (view, chosen) => this.select({ tab: view, choice: chosen }),
      onAction: (action, say) =>
        link.request({ type: 'act', profile: entry?.id ?? null, action }, (output) => {
          const line = lastLineOf(output);
          return line && say(line);
        }),
    };
    void this.pages
      .show(`${this.drawn.pages} ${tab} ${choice}`, report?.revision ?? 0, async () => {
        const [content, bokeh] = await Promise.all([blocks(), link.bokeh()]);
        return [content, { ...options, bokeh }];
      })
      .then((drew) => (drew && entry ? this.prefetch(link, entry) : undefined));
  }

  /** One at a time, so that a cell run meanwhile waits for one view at most. */
  private async prefetch(link: KernelLink, entry: ProfileEntry): Promise<void> {
    const { generation } = link;
    for (const [view] of entry.views) {
      const stillShown = this.subject?.link === link && link.generation === generation;
      if (this.isVisible && stillShown && this.selections.get(link)?.profile === entry.id) {
        await link.view(entry, view).catch(() => undefined);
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
    const { notebook, selectKernel } = subject ?? {};
    const isRefused = !ready && link?.status !== 'connecting';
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
          isRefused && selectKernel && button('Choose another kernel', selectKernel),
        ),
      );
    });
  }

  private export({ id }: ProfileEntry, format: ExportFormat): void {
    const asked = this.subject?.link.request({ type: 'export', profile: id, format });
    reportFailure(asked?.then(({ value, buffer }) => download(String(value), buffer)));
  }
}
