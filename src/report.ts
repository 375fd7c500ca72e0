/** The script of the HTML report: the panel's views, with their data already in the page. */
import type { Block } from './protocol';
import type { Bokeh } from './ui/bokeh';
import { fill, h } from './ui/dom';
import { Page } from './ui/page';
import { Tabs } from './ui/tabs';

const data = document.getElementById('dlprof-views')?.textContent ?? '[]';
const views = JSON.parse(data) as { id: string; title: string; blocks: Block[] }[];
const bokeh = (window as unknown as { Bokeh: Bokeh }).Bokeh;
const options = { bokeh, tableRows: 50, tabs: views.map(({ id }) => id), onLink: show };
const pages = new Map(views.map((view) => [view.id, new Page(view.blocks, options)]));
const body = h('div', { role: 'tabpanel' });
const tabs = new Tabs(show);

function show(id: string): void {
  tabs.show(
    views.map((view) => [view.id, view.title]),
    id,
  );
  fill(body, pages.get(id)?.node);
  void pages.get(id)?.draw();
}

document.getElementById('dlprof-report')?.append(tabs.node, body);
tabs.node.hidden = views.length === 1;
show(views[0].id);
