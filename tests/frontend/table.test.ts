import { expect, test } from 'vitest';
import type { Row } from '../../src/protocol';
import { TreeTable } from '../../src/ui/table';

const row = (name: string, ms: number | null, children?: Row[]): Row => ({
  cells: [
    [name, name],
    [ms, `${ms} ms`],
  ],
  children,
});

function table(shown = 10) {
  const rows = [
    row('b', 10, [row('inner gemm', 7), row('other', 3)]),
    row('<i>a', null),
    row('c', 9),
  ];
  const columns = [
    { title: 'Name', numeric: false, essential: true },
    { title: 'Time', numeric: true, essential: true },
  ];
  const { node } = new TreeTable({ type: 'table', title: 'T', caption: '', columns, rows }, shown);
  document.body.replaceChildren(node);
  const find = (text: string) =>
    [...node.querySelectorAll('button')].find((one) => one.textContent === text);
  return {
    node,
    find,
    names: () => [...node.querySelectorAll('.dlprof-name')].map((cell) => cell.textContent),
    filter: (text: string) => {
      const input = node.querySelector('input')!;
      input.value = text;
      input.dispatchEvent(new Event('input'));
    },
  };
}

test('sorts by value, with unknown values last either way', () => {
  const { find, names } = table();
  find('Time')?.click();
  expect(names()).toEqual(['b', 'c', '<i>a']);
  find('Time')?.click();
  expect(names()).toEqual(['c', 'b', '<i>a']);
});

test('opens a row and keeps the focus on it', () => {
  const { find, names } = table();
  find('b')?.focus();
  find('b')?.click();
  expect(names()).toEqual(['b', 'inner gemm', 'other', '<i>a', 'c']);
  expect(document.activeElement?.getAttribute('aria-expanded')).toBe('true');
});

test('a filter opens the way to a match', () => {
  const { filter, names, node } = table();
  filter('GEMM');
  expect(names()).toEqual(['b', 'inner gemm']);
  filter('nothing');
  expect(node.textContent).toContain('No row matches');
});

test('shows more on request, and names as text', () => {
  const { find, names, node } = table(2);
  expect(names()).toHaveLength(2);
  find('Show more')?.click();
  expect(names()).toHaveLength(3);
  expect(node.querySelector('i')).toBeNull();
});
