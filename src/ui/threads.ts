import type { ThreadChange, ThreadState } from '../protocol';
import { button, fill, h, keepingFocus, messageOf } from './dom';

export interface ThreadActions {
  /** Resolves to the size of torch's own inter-op pool afterwards. */
  change(change: ThreadChange): Promise<number>;
  restartWith(change: ThreadChange): void;
}

// torch takes one inter-op value per process, so wait until the arrow keys have come to rest.
const SETTLE_MS = { intra: 0, inter: 400 };
const DRAG_MS = 600;

class Slider {
  readonly node: HTMLElement;
  private readonly input: HTMLInputElement;
  private readonly readout = h('b', { 'aria-hidden': true });
  private readonly mark = h('span', { class: 'dlprof-mark', 'aria-hidden': true });
  private timer: number | undefined;
  /** Whether the handle shows the user's wish rather than the kernel's state. */
  private held = false;

  constructor(
    label: string,
    settleMs: number,
    onChange: (value: number) => void,
    onMove?: () => void,
  ) {
    const commitAfter = (ms: number) => {
      this.held = true;
      this.readout.textContent = this.input.value;
      window.clearTimeout(this.timer);
      const commit = () => {
        this.held = false;
        onChange(this.input.valueAsNumber);
      };
      this.timer = ms ? window.setTimeout(commit, ms) : void commit();
    };
    this.input = h('input', {
      type: 'range',
      min: 1,
      step: 1,
      'aria-label': label,
      // Intra-op follows a drag that pauses; inter-op waits for the release.
      oninput: () => {
        this.readout.textContent = this.input.value;
        if (!settleMs) {
          commitAfter(DRAG_MS);
        }
        onMove?.();
      },
      onchange: () => commitAfter(settleMs),
    });
    this.node = h(
      'div',
      { class: 'dlprof-slider' },
      h('span', { 'aria-hidden': true }, label.replace(' threads', '')),
      h('span', { class: 'dlprof-track' }, this.input, this.mark),
      this.readout,
    );
  }

  get value(): number {
    return this.input.valueAsNumber;
  }

  show(value: number | null, state: ThreadState): void {
    const cores = `${state.usable_cores} ${state.usable_cores === 1 ? 'core' : 'cores'}`;
    this.input.max = String(Math.max(state.slider_max, value ?? 0));
    this.mark.textContent = cores;
    this.mark.style.setProperty('--at', String((state.usable_cores - 1) / (+this.input.max - 1)));
    if (!this.held) {
      this.input.value = String(value ?? state.usable_cores);
      this.readout.textContent = value === null ? '–' : String(value);
    }
    this.input.setAttribute('aria-valuetext', `${this.input.value}, with ${cores} usable`);
    this.node.classList.toggle('dlprof-over', this.input.valueAsNumber > state.usable_cores);
  }
}

/** The two sliders, with what is in force and what is still waiting for the kernel. */
export class ThreadControls {
  readonly node: HTMLElement;
  private readonly status = h('div', { role: 'status' });
  private readonly sliders: Record<'intra' | 'inter', Slider>;
  private readonly preview = h('p', { class: 'dlprof-preview', 'aria-live': 'polite' });
  private previews: string[] = [];
  private state: ThreadState | null = null;
  private pending: ThreadChange[] = [];
  private refusedInter: number | null = null;
  private failure = '';

  constructor(private readonly actions: ThreadActions) {
    const slider = (key: 'intra' | 'inter', label: string, onMove?: () => void) =>
      new Slider(label, SETTLE_MS[key], (value) => void this.send({ [key]: value }), onMove);
    this.sliders = {
      intra: slider('intra', 'Intra-op threads', () => this.showPreview()),
      inter: slider('inter', 'Inter-op threads'),
    };
    this.sliders.inter.node.title =
      'How many pools the operator scheduler runs independent operators in. Applies at once.';
    const reset = button('Reset', () => void this.send({ reset: true }), {
      class: 'dlprof-link',
      'aria-label': 'Reset threads',
    });
    this.node = h(
      'div',
      {},
      h('div', { class: 'dlprof-row' }, h('h3', {}, 'Threads'), reset),
      this.sliders.intra.node,
      this.preview,
      this.sliders.inter.node,
      this.status,
    );
  }

  show(state: ThreadState, previews = this.previews): void {
    [this.state, this.previews] = [state, previews];
    const wanted: ThreadChange = Object.assign({}, ...this.pending) as ThreadChange;
    this.sliders.intra.show(wanted.intra ?? state.intra, state);
    this.sliders.inter.show(wanted.inter ?? state.inter, state);
    this.showPreview();
    const inter = this.refusedInter === state.torch_inter ? null : this.refusedInter;
    const restart = () =>
      this.actions.restartWith({ intra: state.intra ?? undefined, inter: inter ?? undefined });
    const warnings = this.failure ? [this.failure] : state.warnings;
    keepingFocus(this.status, () =>
      fill(
        this.status,
        this.pending.length > 0 &&
          h('p', { class: 'dlprof-pending' }, 'Pending: applies when the kernel is free.'),
        h('p', { class: 'dlprof-note' }, state.summary),
        ...warnings.map((text) => h('p', { class: 'dlprof-warning' }, text)),
        inter !== null &&
          button(`Using TorchScript? Restart with inter=${inter}…`, restart, {
            class: 'dlprof-link',
            'data-key': 'restart',
          }),
      ),
    );
  }

  /** Its room is kept whenever there are previews, so the slider never jumps under the pointer. */
  private showPreview(): void {
    this.preview.hidden = this.previews.length === 0;
    this.preview.textContent = this.previews[this.sliders.intra.value - 1] ?? '';
  }

  private async send(change: ThreadChange): Promise<void> {
    this.pending.push(change);
    this.failure = '';
    this.redraw();
    try {
      const inter = await this.actions.change(change);
      this.refusedInter =
        change.inter !== undefined && change.inter !== inter ? change.inter : null;
    } catch (error) {
      this.failure = `The threads were not changed. ${messageOf(error)}`;
    }
    this.pending = this.pending.filter((other) => other !== change);
    this.redraw();
  }

  private redraw(): void {
    if (this.state) {
      this.show(this.state);
    }
  }
}
