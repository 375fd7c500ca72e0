import { Widget } from '@lumino/widgets';
import type { Block, ExportFormat, KernelState, ProfileEntry } from '../protocol';
import { lastLineOf } from '../ui/controls';
import { button, fill, h, keepingFocus } from '../ui/dom';
import { exportMenu, HistoryList } from '../ui/history';
import type { PageOptions } from '../ui/page';
import { follow, type Selection, Selections } from '../ui/selection';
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
  /** Of the notebook or file. */
  name: () => string;
  notebook?: NotebookHost;
  /** Shown in place of a file's views while they are not there. */
  placeholder?: () => [title: string, advice: string];
  /** Why what is shown may be out of date. */
  caveat?: () => string;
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
  private readonly selections: Selections;
  private readonly footers = new WeakMap<KernelLink, { footer: Footer; generation: number }>();
  private readonly history = new HistoryList({
    show: ({ id }) => this.select({ profile: id, tab: 'overview', choice: null }),
    pick: (picked) => this.select({ picked }),
    compare: (a, b) => this.compare(a, b),
    rename: ({ id }, name) =>
      reportFailure(this.subject?.link.request({ type: 'rename', profile: id, name })),
    export: (entry, format) => this.export(entry, format),
    goToCell: (cell) => this.subject?.notebook?.reveal(cell),
  });
  private subject: Subject | null = null;
  private drawn = { pages: '', header: '', message: '' };

  /** `place` tells this explorer from others after a reload. */
  constructor(
    private readonly preferences: Preferences,
    place: string,
  ) {
    super();
    this.selections = new Selections(place);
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
    const selection = this.selection;
    if (state && selection) {
      follow(selection, state, this.preferences.values.followNewest);
      this.selections.save(state);
    }
    const entry = state?.profiles.find(({ id }) => id === selection?.profile);
    const hasTabs = Boolean(entry ?? state?.reports.length);
    this.header.hidden = !subject;
    this.tabs.node.hidden = !hasTabs;
    this.footerNode.hidden = !(state && subject?.notebook);
    if (subject) {
      this.drawHeader(subject, selection, entry);
    }
    if (subject && state && selection && hasTabs) {
      this.drawBody(subject, state, selection, entry);
    } else {
      this.drawMessage(subject);
    }
    if (subject?.notebook && state) {
      this.footerOf(subject.link, subject.notebook).show(state, entry);
    }
  };

  async tune(): Promise<void> {
    const { link, notebook } = this.subject ?? {};
    if (link && notebook) {
      await link.connect();
      await this.footerOf(link, notebook).autoTune.start();
    }
  }

  /** Shows what the other explorer does. */
  takeOver(other: Explorer): void {
    this.select(structuredClone(other.selection ?? {}));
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
    Object.assign(this.selection ?? {}, change);
    this.redraw();
  }

  private compare(a: number, b: number): void {
    this.select({ pair: [a, b], tab: 'compare' });
  }

  private get selection(): Selection | undefined {
    const state = this.subject?.link.state;
    return state ? this.selections.of(state) : undefined;
  }

  /** Each kernel keeps its own, with the changes and searches that are under way there. */
  private footerOf(link: KernelLink, notebook: NotebookHost): Footer {
    const { generation } = link;
    const kept = this.footers.get(link);
    const footer =
      kept?.generation === generation
        ? kept.footer
        : new Footer(link, notebook, (a, b) => this.compare(a, b));
    this.footers.set(link, { footer, generation });
    if (!this.footerNode.contains(footer.nodes[0])) {
      fill(this.footerNode, ...footer.nodes);
    }
    return footer;
  }

  /** Runs `draw` only if `content` differs from last time, so open menus and focus survive. */
  private ifChanged(part: keyof typeof this.drawn, content: unknown, draw: () => void): void {
    const text = JSON.stringify(content);
    if (this.drawn[part] !== text) {
      this.drawn[part] = text;
      keepingFocus(this.node, draw);
    }
  }

  private drawHeader(subject: Subject, at?: Selection, entry?: ProfileEntry): void {
    const { profiles = [], reports = [] } = subject.link.state ?? {};
    const nameOf = (wanted: number) => profiles.find(({ id }) => id === wanted)?.name;
    // These pages are not about the chosen profile, so it is not named above them.
    const instead =
      at?.tab === 'compare' && at.pair
        ? `${nameOf(at.pair[1])} against ${nameOf(at.pair[0])}`
        : reports.some(({ kind }) => kind === at?.tab) && 'Newest result';
    const [name, caveat] = [subject.name(), subject.caveat?.()];
    this.ifChanged('header', [profiles, entry?.id, instead, name, caveat], () => {
      const picker = h(
        'select',
        {
          'aria-label': 'Profile',
          'data-key': 'profile',
          onchange: () => this.select({ profile: Number(picker.value), choice: null }),
        },
        ...[...profiles]
          .reverse()
          .map(({ id, name }) => h('option', { value: id, selected: id === entry?.id }, name)),
      );
      const shown = instead ? undefined : entry;
      const label = 'Open in the main area';
      fill(
        this.header,
        h('h3', { title: name }, name),
        instead ? h('span', { title: instead }, instead) : shown && subject.notebook && picker,
        shown && exportMenu(shown, (...choice) => this.export(...choice)),
        this.onExpand && button('⤢', this.onExpand, { title: label, 'aria-label': label }),
        caveat && h('p', { class: 'dlprof-warning', role: 'status' }, caveat),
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
      this.history.show(state.profiles, at.picked, state.token);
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
      if (this.isVisible && stillShown && this.selection?.profile === entry.id) {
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
          ready &&
            notebook &&
            button('Profile this cell', () => notebook.profile(null), {
              class: 'dlprof-button dlprof-primary',
            }),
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
