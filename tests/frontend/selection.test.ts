import { expect, test } from 'vitest';
import type { KernelState } from '../../src/protocol';
import { firstSelection, follow } from '../../src/ui/selection';

function state(ids: number[], revisions: Record<string, number>): KernelState {
  const reports = Object.entries(revisions).map(([kind, revision]) => ({
    kind,
    revision,
    quiet: kind === 'schedule',
  }));
  return { profiles: ids.map((id) => ({ id })), reports } as KernelState;
}

function tabsThrough(...states: KernelState[]): string[] {
  const selection = firstSelection(states[0]);
  return states.map((next) => {
    follow(selection, next, true);
    return selection.tab;
  });
}

test('the newest report or profile takes the stage, but a schedule never does', () => {
  const tabs = tabsThrough(
    state([1], {}),
    state([1], { tuning: 2 }),
    state([1], { tuning: 2, schedule: 3 }),
    state([1, 2], { tuning: 2, schedule: 3 }),
    state([1, 2, 3], { tuning: 5, scale: 4, schedule: 6 }),
  );
  expect(tabs).toEqual(['overview', 'tuning', 'tuning', 'overview', 'tuning']);
});

test('after a reload, an old report is shown only if there is no profile', () => {
  expect(tabsThrough(state([1], { scale: 1 }))).toEqual(['overview']);
  expect(tabsThrough(state([], { tuning: 1, scale: 2 }))).toEqual(['scale']);
});
