import type { Row, TableBlock } from '../protocol';
import { button, fill, h, keepingFocus } from './dom';

/** A table that sorts, filters, and opens its rows level by level. */
export class TreeTable {
  readonly node: HTMLElement;
  private readonly table: HTMLTableElement;
  private readonly more = button('Show more', () => this.update(() => (this.shown *= 3)));
  private readonly toggled = new Set<Row>();
  private sort: { column: number; descending: boolean } | null = null;
  private filter = '';

  constructor(
    private readonly block: TableBlock,
    private shown: number,
  ) {
    this.table = h('table', { 'aria-label': block.title });
    const search = h('input', {
      type: 'search',
      placeholder: 'Filter',
      'aria-label': `Filter ${block.title}`,
      oninput: () =>
        this.update(() => {
          this.filter = search.value.trim().toLowerCase();
          this.toggled.clear();
        }),
    });
    this.node = h(
      'section',
      { class: 'dlprof-table dlprof-wide' },
      h('h3', {}, block.title),
      h('p', { class: 'dlprof-note' }, block.caption),
      search,
      this.table,
      this.more,
    );
    if (block.rows.length === 1) {
      this.toggled.add(block.rows[0]);
    }
    this.update(() => undefined);
  }

  private update(change: () => unknown): void {
    change();
    const rows = this.arranged(this.block.rows, false);
    const lines = rows.slice(0, this.shown).flatMap((row) => this.lines(row, '', 0, false));
    const nothing = h('tr', {}, h('td', { colspan: 2, class: 'dlprof-note' }, 'No row matches.'));
    this.more.hidden = rows.length <= this.shown;
    keepingFocus(this.table, () =>
      fill(this.table, this.head(), h('tbody', {}, ...(lines.length ? lines : [nothing]))),
    );
  }

  private head(): HTMLElement {
    const cells = this.block.columns.map(({ title, numeric }, column) => {
      const descending = this.sort?.column === column ? this.sort.descending : null;
      const sortBy = () =>
        this.update(
          () => (this.sort = { column, descending: descending === null ? numeric : !descending }),
        );
      const order = descending === null ? undefined : descending ? 'descending' : 'ascending';
      return h(
        'th',
        { scope: 'col', class: this.classOf(column), 'aria-sort': order },
        button(title, sortBy, { class: 'dlprof-plain', 'data-key': `sort ${column}` }),
      );
    });
    return h('thead', {}, h('tr', {}, ...cells));
  }

  private classOf(column: number): string {
    const { numeric, essential } = this.block.columns[column];
    return `${numeric ? 'dlprof-number' : ''} ${essential ? '' : 'dlprof-optional'}`;
  }

  private matchesItself(row: Row): boolean {
    return row.cells.some(
      ([value, text]) => typeof value === 'string' && text.toLowerCase().includes(this.filter),
    );
  }

  private matches(row: Row): boolean {
    return this.matchesItself(row) || !!row.children?.some((child) => this.matches(child));
  }

  private arranged(rows: Row[], underMatch: boolean): Row[] {
    const kept = rows.filter((row) => !this.filter || underMatch || this.matches(row));
    if (!this.sort) {
      return kept;
    }
    const { column, descending } = this.sort;
    return kept.sort((first, second) => {
      const [a, b] = [first.cells[column][0], second.cells[column][0]];
      if (a === null || b === null) {
        return Number(a === null) - Number(b === null);
      }
      const order =
        typeof a === 'number' ? a - Number(b) : a.localeCompare(String(b), [], { numeric: true });
      return descending ? -order : order;
    });
  }

  private lines(row: Row, parentKey: string, depth: number, underMatch: boolean): HTMLElement[] {
    const matched = underMatch || !this.filter || this.matchesItself(row);
    // A row that is listed only for what it holds starts open.
    const open = this.toggled.has(row) === matched;
    const name = row.cells[0][1];
    // Long names may break after each separator, rather than in the middle of a word.
    const parts = name.split(/(?<=::|[_.])/).flatMap((part) => [part, h('wbr')]);
    const key = `${parentKey}/${name}`;
    const toggle = () => this.update(() => this.toggled.delete(row) || this.toggled.add(row));
    const control = { type: 'button', class: 'dlprof-plain', onclick: toggle, 'data-key': key };
    const text = h('span', { class: 'dlprof-clamped' }, ...parts);
    const label = row.children
      ? h('button', { ...control, 'aria-label': name, 'aria-expanded': open }, text)
      : text;
    const first = h('td', { class: 'dlprof-name', title: name }, label, this.extras(row));
    first.style.setProperty('--depth', String(depth));
    const others = row.cells
      .slice(1)
      .map(([, text], index) => h('td', { class: this.classOf(index + 1) }, text));
    const children = open ? this.arranged(row.children ?? [], matched) : [];
    return [
      h('tr', {}, first, ...others),
      ...children.flatMap((child) => this.lines(child, key, depth + 1, matched)),
    ];
  }

  /** The columns that a narrow panel hides, as a line under the name. */
  private extras(row: Row): HTMLElement {
    const parts = this.block.columns.flatMap(({ title, numeric, essential }, index) => {
      const [value, text] = row.cells[index];
      const labelled = numeric ? `${title} ${text}`.replaceAll(' ', '\u00a0') : text;
      return essential || value === null || !text ? [] : [labelled];
    });
    const text = parts.join(' · ');
    return h('div', { class: 'dlprof-extras', title: text }, text);
  }
}
