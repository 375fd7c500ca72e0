import { beforeEach, expect, test, vi } from 'vitest';
import type { ThreadChange } from '../../src/protocol';
import { ThreadControls } from '../../src/ui/threads';

const STATE = {
  intra: 4,
  inter: 2,
  torch_inter: 2,
  usable_cores: 4,
  slider_max: 8,
  summary: '',
  warnings: [],
};

function controls(answer: () => Promise<number>) {
  const change = vi.fn<(change: ThreadChange) => Promise<number>>(answer);
  const threads = new ThreadControls({ change, restartWith: vi.fn() });
  threads.show(STATE);
  const [intra, inter] = threads.node.querySelectorAll('input');
  const move = (slider: HTMLInputElement, value: number) => {
    slider.value = String(value);
    slider.dispatchEvent(new Event('input'));
    slider.dispatchEvent(new Event('change'));
  };
  return { threads, change, intra, inter, move };
}

beforeEach(() => void vi.useFakeTimers());

test('an unanswered change is pending, and an older state does not move the handle back', () => {
  const { threads, intra, move } = controls(() => new Promise(() => undefined));
  move(intra, 6);
  threads.show(STATE);
  expect(intra.value).toBe('6');
  expect(threads.node.textContent).toContain('Pending');
  expect(threads.node.querySelectorAll('.dlprof-over')).toHaveLength(1);
});

test('arrow keys send only the last inter-op value, and TorchScript is offered a restart', async () => {
  const { threads, change, inter, move } = controls(() => Promise.resolve(2));
  [3, 4, 5].forEach((value) => move(inter, value));
  await vi.runAllTimersAsync();
  expect(change.mock.calls).toEqual([[{ inter: 5 }]]);
  threads.show({ ...STATE, inter: 5 });
  expect(inter.value).toBe('5');
  expect(threads.node.textContent).toContain('Restart with inter=5');
  threads.show({ ...STATE, inter: 5, torch_inter: 5 });
  expect(threads.node.textContent).not.toContain('Restart');
});

test('the prediction follows the handle without asking the kernel', () => {
  const { threads, change, intra } = controls(() => Promise.resolve(2));
  threads.show(STATE, ['one', 'two', 'three', 'four']);
  const preview = threads.node.querySelector<HTMLElement>('.dlprof-preview')!;
  expect(preview.textContent).toBe('four');
  intra.value = '2';
  intra.dispatchEvent(new Event('input'));
  expect(preview.textContent).toBe('two');
  expect(change).not.toHaveBeenCalled();
  threads.show(STATE, []);
  expect(preview.hidden).toBe(true);
});

test('a failure is shown, and the handle returns to what is in force', async () => {
  const { threads, intra, move } = controls(() => Promise.reject(new Error('gone')));
  move(intra, 1);
  await vi.runAllTimersAsync();
  expect(threads.node.textContent).toContain('not changed. gone');
  expect(intra.value).toBe('4');
});
