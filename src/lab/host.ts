/** What the panel needs from Lab: cells, dialogs, notifications and downloads. */
import { Dialog, Notification, showDialog } from '@jupyterlab/apputils';
import { NotebookActions, type NotebookPanel } from '@jupyterlab/notebook';
import type { ThreadChange } from '../protocol';
import { h, messageOf } from '../ui/dom';
import { explain } from './explain';
import type { KernelLink } from './link';

type Cell = NotebookPanel['content']['widgets'][number];

export interface CellText {
  id: string;
  /** Its place in the notebook, from one. */
  number: number;
  source: string;
}

const DOUBLE_CLICK_MS = 500;
const running = new WeakSet<Cell>();
const hasCode = (cell?: Cell | null) =>
  cell?.model.type === 'code' && cell.model.sharedModel.getSource().trim() !== '';

export function reportFailure(work: Promise<unknown> | undefined): void {
  work?.catch((error: unknown) => Notification.error(messageOf(error), { autoClose: 10_000 }));
}

export function download(name: string, content: ArrayBuffer | ArrayBufferView | undefined): void {
  const href = URL.createObjectURL(new Blob([content as BlobPart]));
  h('a', { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export class NotebookHost {
  constructor(
    private readonly panel: NotebookPanel,
    private readonly link: KernelLink,
    private readonly activate: (id: string) => void,
  ) {}

  reveal(cellId: string): void {
    reportFailure(this.scrollTo(cellId));
  }

  /** Runs a cell under the profiler; null means the selected one. */
  profile(cellId: string | null, recordsByItself = false): void {
    reportFailure(this.run(cellId, !recordsByItself));
  }

  /** The selected cell if it has code, and otherwise that one. */
  cellToTune(cellId: string | null): CellText | null {
    const { activeCell, widgets } = this.panel.content;
    const cell = [activeCell, widgets.find(({ model }) => model.id === cellId)].find(hasCode);
    const source = cell?.model.sharedModel.getSource() ?? '';
    return cell ? { id: cell.model.id, number: widgets.indexOf(cell) + 1, source } : null;
  }

  restartWith(change: ThreadChange): void {
    reportFailure(this.restartIfConfirmed(change));
  }

  private find(cellId: string) {
    const cell = this.panel.content.widgets.find(({ model }) => model.id === cellId);
    if (!cell) {
      throw new Error('That cell is no longer in this notebook.');
    }
    return cell;
  }

  private async scrollTo(cellId: string): Promise<void> {
    const { content } = this.panel;
    const cell = this.find(cellId);
    this.activate(this.panel.id);
    content.deselectAll();
    content.activeCellIndex = content.widgets.indexOf(cell);
    await content.scrollToCell(cell, 'start');
  }

  private async run(cellId: string | null, underTheMagic: boolean): Promise<void> {
    const cell = cellId === null ? this.panel.content.activeCell : this.find(cellId);
    if (!cell || !hasCode(cell)) {
      throw new Error('Select a cell with code in it to profile.');
    }
    if (running.has(cell)) {
      return;
    }
    running.add(cell);
    const doubleClick = new Promise((resolve) => setTimeout(resolve, DOUBLE_CLICK_MS));
    try {
      await this.execute(cell, underTheMagic);
    } finally {
      void doubleClick.then(() => running.delete(cell));
    }
  }

  private async execute(cell: Cell, underTheMagic: boolean): Promise<void> {
    const { content, sessionContext } = this.panel;
    await sessionContext.ready;
    await this.link.connect();
    if (!['ready', 'connecting'].includes(this.link.status)) {
      throw new Error(explain(this.link).join('. '));
    }
    // Not awaited: the shell handles messages in order, so a busy kernel can queue both.
    const arm = (armed: boolean) => this.link.request({ type: 'arm', cell: cell.model.id, armed });
    reportFailure(arm(underTheMagic));
    try {
      await NotebookActions.runCells(content, [cell], sessionContext);
    } finally {
      // If the run was cancelled, the next ordinary run must stay ordinary.
      arm(false).catch(() => undefined);
    }
  }

  private async restartIfConfirmed(change: ThreadChange): Promise<void> {
    const { button } = await showDialog({
      title: 'Restart the kernel?',
      body:
        `TorchScript's inter-op pool is set once per process, so inter=${change.inter} reaches ` +
        'it only after a restart. Other code needs none. All variables and unsaved profiles will be lost.',
      buttons: [Dialog.cancelButton(), Dialog.warnButton({ label: 'Restart' })],
      defaultButton: 0,
    });
    if (button.accept) {
      await this.link.restartWith(change);
    }
  }
}
