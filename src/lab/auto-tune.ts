import { lastLineOf } from '../ui/controls';
import { button, fill, h, messageOf } from '../ui/dom';
import type { NotebookHost } from './host';
import type { KernelLink } from './link';

/** Searches threads on a copy of one cell. That cell does not run, and its output stays. */
export class AutoTune {
  private readonly button = button('', () => void this.start());
  private readonly code = h('code');
  private readonly status = h('div', { role: 'status' });
  readonly node = h(
    'div',
    { class: 'dlprof-tune', onpointerenter: () => this.show(this.profiled) },
    h('div', { class: 'dlprof-row' }, this.button, this.code),
    this.status,
  );
  private profiled: string | null = null;
  private isRunning = false;

  constructor(
    private readonly link: KernelLink,
    private readonly notebook: NotebookHost,
  ) {}

  /** `profiled` is the cell to take if the selected one has no code. */
  show(profiled: string | null): void {
    this.profiled = profiled;
    if (this.isRunning) {
      return;
    }
    const cell = this.notebook.cellToTune(profiled);
    const first = cell?.source.split('\n').find((line) => line.trim() && !line.startsWith('%%'));
    this.button.textContent = cell ? `Auto-tune cell ${cell.number}` : 'Auto-tune';
    this.code.textContent = first ?? 'Select a cell with code.';
    this.code.title = cell?.source ?? '';
  }

  async start(): Promise<void> {
    if (this.isRunning) {
      return;
    }
    this.show(this.profiled);
    this.isRunning = this.button.disabled = true;
    const say = (text: string) => fill(this.status, h('p', { class: 'dlprof-note' }, text));
    try {
      const source = this.notebook.cellToTune(this.profiled)?.source;
      if (!source) {
        throw new Error('Select a cell with code in it to tune.');
      }
      say('Timing a copy of the cell… Interrupt the kernel to stop.');
      const progress = (output: string) => lastLineOf(output) && say(lastLineOf(output));
      say(String((await this.link.request({ type: 'tune', source }, progress)).value));
    } catch (error) {
      fill(this.status, h('p', { class: 'dlprof-warning', role: 'alert' }, messageOf(error)));
    }
    this.isRunning = this.button.disabled = false;
    this.show(this.profiled);
  }
}
