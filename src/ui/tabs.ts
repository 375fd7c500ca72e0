import { button, fill, h, keepingFocus } from './dom';

type Tab = [id: string, title: string];

/** The user's questions. A view that is not named belongs to the first. */
const QUESTIONS: [question: string, views: string[]][] = [
  ['Where time went', []],
  ['How fast', ['projection', 'simulation', 'scale']],
  ['What to change', ['findings', 'optimization', 'tuning', 'race', 'schedule']],
  ['History', ['history', 'compare']],
];

const questionOf = (id: string) =>
  (QUESTIONS.find(([, views]) => views.includes(id)) ?? QUESTIONS[0])[0];

/** The questions, and beneath them the tabs of one, which answer the arrow keys. */
export class Tabs {
  private readonly questions = h('div', { class: 'dlprof-questions' });
  private readonly row = h('div', {
    role: 'tablist',
    class: 'dlprof-tabs',
    'aria-label': 'Views',
    onkeydown: (event: KeyboardEvent) => this.onKey(event),
  });
  readonly node = h('nav', { 'aria-label': 'Questions' }, this.questions, this.row);
  private readonly lastSeen = new Map<string, string>();
  private ids: string[] = [];
  private current = '';
  private drawn = '';

  constructor(private readonly onSelect: (id: string) => void) {}

  show(tabs: Tab[], current: string): void {
    const content = JSON.stringify([tabs, current]);
    if (content === this.drawn) {
      return;
    }
    const asked = questionOf(current);
    const tabsOf = (question: string) => tabs.filter(([id]) => questionOf(id) === question);
    [this.ids, this.current, this.drawn] = [tabsOf(asked).map(([id]) => id), current, content];
    this.lastSeen.set(asked, current);
    const questions = QUESTIONS.filter(([name]) => tabsOf(name).length).map(([name]) =>
      this.question(name, tabsOf(name), name === asked),
    );
    const buttons = tabsOf(asked).map(([id, title]) =>
      button(title, () => this.onSelect(id), {
        role: 'tab',
        class: 'dlprof-plain',
        'aria-selected': id === current,
        tabindex: id === current ? 0 : -1,
        'data-key': id,
      }),
    );
    keepingFocus(this.node, () => {
      fill(this.questions, ...questions);
      fill(this.row, ...buttons);
    });
  }

  private question(name: string, tabs: Tab[], isAsked: boolean): HTMLElement {
    const open = () => (tabs.find(([id]) => id === this.lastSeen.get(name)) ?? tabs[0])[0];
    return button(name, () => this.onSelect(open()), {
      class: 'dlprof-plain',
      title: tabs.map(([, title]) => title).join(', '),
      'aria-pressed': isAsked,
      'data-key': name,
    });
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
      (this.row.children[next] as HTMLElement).focus();
    }
  }
}
