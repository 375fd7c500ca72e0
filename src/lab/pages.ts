import type { Block } from '../protocol';
import { button, fill, h, keepingFocus, messageOf } from '../ui/dom';
import { Page, type PageOptions } from '../ui/page';

export type PageSource = () => Promise<[Block[], PageOptions]>;

/** The scrolling body of the panel. Drawn pages are kept, so going back to a tab is instant. */
export class PageStack {
  readonly node = h('div', { class: 'dlprof-body', role: 'tabpanel', tabindex: 0 });
  private readonly pages = new Map<string, { page: Page; revision: number }>();
  private current: string | HTMLElement | null = null;

  showElement(element: HTMLElement): void {
    if (this.current !== element) {
      this.current = element;
      fill(this.node, element);
    }
  }

  /** Resolves to true if this call drew the page. A new revision replaces the slot's page. */
  async show(slot: string, revision: number, source: PageSource): Promise<boolean> {
    const key = `${slot} ${revision}`;
    if (this.current === key) {
      return false;
    }
    this.current = key;
    const kept = this.pages.get(slot);
    const refreshes = this.node.contains(kept?.page.node ?? null);
    let page = kept?.revision === revision ? kept.page : undefined;
    const hadFocus = this.node.contains(document.activeElement);
    if (!page) {
      if (!hadFocus && !refreshes) {
        fill(this.node, h('p', { class: 'dlprof-pending' }, 'Waiting for the kernel…'));
      }
      try {
        const [blocks, options] = await source();
        if (this.current !== key) {
          return false;
        }
        page = new Page(blocks, options);
      } catch (error) {
        if (this.current === key) {
          this.showFailure(error, () => this.show(slot, revision, source));
        }
        return false;
      }
      this.pages.get(slot)?.page.dispose();
      this.pages.set(slot, { page, revision });
    }
    const { node } = page;
    keepingFocus(this.node, () => fill(this.node, node));
    if (!refreshes) {
      this.node.scrollTop = 0;
    }
    await page.draw();
    return true;
  }

  clear(): void {
    this.pages.forEach(({ page }) => page.dispose());
    this.pages.clear();
    this.current = typeof this.current === 'string' ? null : this.current;
  }

  private showFailure(error: unknown, again: () => Promise<boolean>): void {
    const retry = () => {
      this.current = null;
      void again();
    };
    const warning = h('p', { class: 'dlprof-warning', role: 'alert' }, messageOf(error));
    fill(this.node, warning, button('Try again', retry));
  }
}
