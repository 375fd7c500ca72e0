/** The blocks that do something when pressed. */
import { button, fill, h, messageOf } from './dom';

export type Progress = (text: string) => void;

const COPIED_MS = 1500;

export function codeBox(code: string): HTMLElement {
  const text = h('pre', { tabindex: 0 }, code);
  const copyText = async () => {
    try {
      await navigator.clipboard.writeText(code);
      copy.textContent = 'Copied';
    } catch {
      // A page served over plain HTTP has no clipboard, but the keyboard can still copy.
      window.getSelection()?.selectAllChildren(text);
      copy.textContent = 'Selected';
    }
    setTimeout(() => (copy.textContent = 'Copy'), COPIED_MS);
  };
  const copy = button('Copy', () => void copyText(), { class: 'dlprof-link' });
  return h('div', { class: 'dlprof-code dlprof-wide' }, text, copy);
}

export function actionButton(label: string, run: (say: Progress) => Promise<unknown>): HTMLElement {
  const status = h('div', { role: 'status' });
  const say = (text: string) => fill(status, h('p', { class: 'dlprof-note' }, text));
  const press = async () => {
    start.disabled = true;
    say('Working… Interrupt the kernel to stop.');
    try {
      await run(say);
      fill(status);
    } catch (error) {
      fill(status, h('p', { class: 'dlprof-warning', role: 'alert' }, messageOf(error)));
    }
    start.disabled = false;
  };
  const start = button(label, () => void press(), { class: 'dlprof-button dlprof-primary' });
  return h('div', { class: 'dlprof-action dlprof-wide' }, start, status);
}

/** What a terminal would now show of a text progress bar, without the bar itself. */
export function lastLineOf(output: string): string {
  const lines = output.split(/[\r\n]/).filter((line) => line.trim());
  return (lines.at(-1) ?? '').replace(/\|.*\|/, ' ·').trim();
}
