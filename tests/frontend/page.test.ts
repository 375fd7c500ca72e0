import { expect, test, vi } from 'vitest';
import type { Block } from '../../src/protocol';
import type { Bokeh } from '../../src/ui/bokeh';
import { lastLineOf, type Progress } from '../../src/ui/controls';
import { Page, type PageOptions } from '../../src/ui/page';

function draw(blocks: Block[], options: Partial<PageOptions> = {}) {
  const defaults = { bokeh: {} as Bokeh, tableRows: 5, tabs: [], onLink: vi.fn() };
  const { node } = new Page(blocks, { ...defaults, ...options });
  return { node, buttons: [...node.querySelectorAll('button')] };
}

const ACTION: Block = { type: 'action', label: 'Project', action: 'project' };

test('a link is drawn only if its tab exists, and an action only if there is a kernel', () => {
  const onLink = vi.fn();
  const link = (view: string): Block => ({ type: 'link', label: view, view, choice: 2 });
  const { buttons } = draw([link('here'), link('gone'), ACTION], { tabs: ['here'], onLink });
  expect(buttons.map((one) => one.textContent)).toEqual(['here']);
  buttons[0].click();
  expect(onLink).toHaveBeenCalledWith('here', 2);
});

test('code stays text, and is copied as it is', async () => {
  const [code, writeText] = ['<b>x</b>\n  y', vi.fn()];
  vi.stubGlobal('navigator', { clipboard: { writeText } });
  const { node, buttons } = draw([{ type: 'code', code }]);
  expect(node.querySelector('pre')?.textContent).toBe(code);
  buttons[0].click();
  await vi.waitFor(() => expect(buttons[0].textContent).toBe('Copied'));
  expect(writeText).toHaveBeenCalledWith(code);
});

test('an action shows its progress, then its failure, and can be tried again', async () => {
  let fail: (error: Error) => void = () => undefined;
  const onAction = (_: string, say: Progress) => {
    say(lastLineOf('Starting\n\rReplay  10%|#  | 00:01\rReplay  50%|## | 00:02\r   \r'));
    return new Promise((_, reject) => (fail = reject));
  };
  const { node, buttons } = draw([ACTION], { onAction });
  buttons[0].click();
  expect(buttons[0].disabled).toBe(true);
  expect(node.textContent).toContain('Replay  50% · 00:02');
  fail(new Error('No memory'));
  await vi.waitFor(() => expect(buttons[0].disabled).toBe(false));
  expect(node.querySelector('[role=alert]')?.textContent).toBe('No memory');
});

test('a chart that needs scrolling keeps its place, and is drawn after those in view', async () => {
  const shownAtEachDrawing: (string | undefined)[] = [];
  const embed_item = () => {
    shownAtEachDrawing.push(page.node.dataset.shown);
    return Promise.resolve({ roots: [], clear: vi.fn() });
  };
  const plot = { doc: { roots: [{ attributes: { height: 170 } }] } };
  const chart = { type: 'chart', title: '', caption: '', plot, legend: [], full_width: false };
  const bokeh = { documents: [], embed: { embed_item } };
  const options = { bokeh, tableRows: 5, tabs: [], onLink: vi.fn() };
  const page: Page = new Page([chart, chart] as Block[], options);
  document.body.append(page.node);
  const below = page.node.querySelectorAll<HTMLElement>('[role=img]')[1];
  below.getBoundingClientRect = () => ({ top: innerHeight + 1 }) as DOMRect;
  expect(below.style.minHeight).toBe('170px');
  await page.draw();
  expect(shownAtEachDrawing).toEqual([undefined, 'true']);
  expect(page.node.dataset.drawn).toBe('true');
});
