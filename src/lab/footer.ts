import type { KernelState, ProfileEntry } from '../protocol';
import { button, fill, h, keepingFocus } from '../ui/dom';
import { ThreadControls } from '../ui/threads';
import { AutoTune } from './auto-tune';
import type { NotebookHost } from './host';
import type { KernelLink } from './link';

/** The thread controls, and the shown cell's last two runs. */
export class Footer {
  readonly nodes: HTMLElement[];
  readonly autoTune: AutoTune;
  private readonly threads: ThreadControls;
  private readonly reruns = h('div', { class: 'dlprof-reruns' });
  private drawn = '';

  constructor(
    link: KernelLink,
    private readonly notebook: NotebookHost,
    private readonly onCompare: (a: number, b: number) => void,
  ) {
    this.threads = new ThreadControls({
      change: async (change) =>
        (await link.request({ type: 'threads', ...change })).value as number,
      restartWith: (change) => notebook.restartWith(change),
    });
    this.autoTune = new AutoTune(link, notebook);
    this.nodes = [this.threads.node, h('div', {}, this.autoTune.node, this.reruns)];
  }

  show(state: KernelState, entry: ProfileEntry | undefined): void {
    this.threads.show(state.threads, entry?.previews ?? []);
    const cell = entry?.cell ?? null;
    this.autoTune.show(cell);
    const runs = state.profiles.filter((run) => cell && run.cell === cell && run.id <= entry!.id);
    const [now, before] = runs.reverse() as (ProfileEntry | undefined)[];
    const content = JSON.stringify([now, before]);
    if (content === this.drawn) {
      return;
    }
    this.drawn = content;
    const rerun = () => this.notebook.profile(cell, now?.records);
    keepingFocus(this.reruns, () =>
      fill(
        this.reruns,
        before && h('p', { class: 'dlprof-note' }, `Before: ${before.summary}`),
        before && h('p', {}, `This run: ${now?.summary}`),
        cell && button('Re-run this cell', rerun, { 'data-key': 'rerun' }),
        now && before && button('Compare runs', () => this.onCompare(before.id, now.id)),
      ),
    );
  }
}
