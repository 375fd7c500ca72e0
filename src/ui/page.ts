import type { Block, ChartBlock } from '../protocol';
import { type Bokeh, embed, heightOf } from './bokeh';
import { actionButton, codeBox, type Progress } from './controls';
import { button, h, messageOf } from './dom';
import { TreeTable } from './table';

export interface PageOptions {
  bokeh: Bokeh;
  tableRows: number;
  onChoice?: (choice: number) => void;
  /** Links to other tabs than these are left out. */
  tabs: string[];
  onLink: (view: string, choice: number | null) => void;
  onAction?: (action: string, say: Progress) => Promise<unknown>;
}

const LATER_MS = 50;

/** Keeps a number on the same line as its unit. */
const unbroken = (text: string) => text.replace(/(\d) /g, '$1\u00a0');

/** One view's blocks. Put `node` in the document, then call `draw` for the charts. */
export class Page {
  readonly node: HTMLElement;
  private readonly charts: [ChartBlock, HTMLElement][] = [];
  private readonly drawings = new Map<HTMLElement, Promise<() => void>>();

  constructor(
    blocks: Block[],
    private readonly options: PageOptions,
  ) {
    this.node = h('div', { class: 'dlprof-page' }, ...blocks.map((block) => this.element(block)));
  }

  /** Charts that need scrolling wait until the others are painted. */
  async draw(): Promise<void> {
    const inView = this.charts.filter(([, at]) => at.getBoundingClientRect().top < innerHeight);
    await this.drawCharts(inView);
    this.node.dataset.shown = 'true';
    if (this.drawings.size < this.charts.length) {
      await new Promise((resolve) => setTimeout(resolve, LATER_MS));
      await this.drawCharts(this.node.isConnected ? this.charts : []);
    }
    if (this.drawings.size === this.charts.length) {
      this.node.dataset.drawn = 'true';
    }
  }

  dispose(): void {
    this.node.remove();
    this.drawings.forEach((drawing) => void drawing.then((free) => free()));
  }

  private async drawCharts(charts: [ChartBlock, HTMLElement][]): Promise<void> {
    for (const [chart, target] of charts) {
      if (!this.drawings.has(target)) {
        this.drawings.set(target, this.drawChart(chart, target));
      }
    }
    await Promise.all(this.drawings.values());
  }

  private drawChart(chart: ChartBlock, target: HTMLElement): Promise<() => void> {
    return embed(this.options.bokeh, chart.plot, target).catch((error: unknown) => {
      if (target.isConnected) {
        target.textContent = `This chart could not be drawn: ${messageOf(error)}`;
        console.error(error);
      } else {
        // The user has left for another tab, and Bokeh draws only in the document.
        this.drawings.delete(target);
      }
      return () => undefined;
    });
  }

  private element(block: Block): HTMLElement | undefined {
    const { tabs, onLink, onAction } = this.options;
    switch (block.type) {
      case 'text':
        return h('p', { class: `dlprof-${block.tone} dlprof-wide` }, block.text);
      case 'figures': {
        const figures = block.figures.map(({ label, value, hint }) =>
          h(
            'div',
            {},
            h('dt', {}, label),
            h('dd', {}, value),
            hint && h('dd', { class: 'dlprof-note' }, unbroken(hint)),
          ),
        );
        return h(
          'section',
          { class: 'dlprof-wide' },
          block.title && h('h3', {}, block.title),
          h('dl', { class: block.title ? 'dlprof-facts' : 'dlprof-figures' }, ...figures),
        );
      }
      case 'choice': {
        const select = h(
          'select',
          { 'data-key': 'choice', onchange: () => this.options.onChoice?.(Number(select.value)) },
          ...block.options.map(([value, text]) =>
            h('option', { value, selected: value === block.selected }, text),
          ),
        );
        return h('label', { class: 'dlprof-choice dlprof-wide' }, block.label, select);
      }
      case 'heading':
        return h('h3', { class: 'dlprof-heading dlprof-wide' }, block.text);
      case 'code':
        return codeBox(block.code);
      case 'link':
        return tabs.includes(block.view)
          ? button(block.label, () => onLink(block.view, block.choice), {
              class: 'dlprof-link dlprof-wide',
            })
          : undefined;
      case 'action':
        return onAction && actionButton(block.label, (say) => onAction(block.action, say));
      case 'table':
        return new TreeTable(block, this.options.tableRows).node;
      case 'chart':
        return this.chart(block);
    }
  }

  private chart(block: ChartBlock): HTMLElement {
    const target = h('div', { role: 'img', 'aria-label': `Chart: ${block.title}` });
    target.style.minHeight = `${heightOf(block.plot)}px`;
    this.charts.push([block, target]);
    const legend = block.legend.map(([name, colour]) => {
      const swatch = h('i');
      swatch.style.background = colour;
      return h('span', {}, swatch, name);
    });
    return h(
      'section',
      { class: `dlprof-chart ${block.full_width ? 'dlprof-wide' : ''}` },
      h('h3', {}, block.title),
      h('p', { class: 'dlprof-note' }, block.caption),
      legend.length > 0 && h('div', { class: 'dlprof-legend' }, ...legend),
      target,
    );
  }
}
