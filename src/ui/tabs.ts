import { button, fill, h, keepingFocus } from './dom';

/** A row of tabs that wraps when narrow, and answers the arrow keys. */
export class Tabs {
  readonly node = h('div', {
    role: 'tablist',
    class: 'dlprof-tabs',
    'aria-label': 'Views',
    onkeydown: (event: KeyboardEvent) => this.onKey(event),
  });
  private ids: string[] = [];
  private current = '';

  constructor(private readonly onSelect: (id: string) => void) {}

  show(tabs: [id: string, title: string][], current: string): void {
    const ids = tabs.map(([id]) => id);
    if (current === this.current && ids.join() === this.ids.join()) {
      return;
    }
    [this.ids, this.current] = [ids, current];
    const buttons = tabs.map(([id, title]) =>
      button(title, () => this.onSelect(id), {
        role: 'tab',
        class: 'dlprof-plain',
        'aria-selected': id === current,
        tabindex: id === current ? 0 : -1,
        'data-key': id,
      }),
    );
    keepingFocus(this.node, () => fill(this.node, ...buttons));
  }

  private onKey(event: KeyboardEvent): void {
    const [index, count] = [this.ids.indexOf(this.current), this.ids.length];
    const moves: Record<string, number | undefined> = {
      ArrowRight: (index + 1) % count,
      ArrowLeft: (index + count - 1) % count,
      Home: 0,
      End: count - 1,
    };
    const next = moves[event.key];
    if (next !== undefined) {
      event.preventDefault();
      this.onSelect(this.ids[next]);
      (this.node.children[next] as HTMLElement).focus();
    }
  }
}
