/** What the panel needs from Lab: cells, dialogs, notifications and downloads. */
import { Dialog, Notification, showDialog } from '@jupyterlab/apputils';
import { NotebookActions, type NotebookPanel } from '@jupyterlab/notebook';
import type { Magic, ThreadChange } from '../protocol';
import { h, messageOf } from '../ui/dom';
import { explain } from './explain';
import type { KernelLink } from './link';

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
  profile(cellId: string | null): void {
    reportFailure(this.runUnder('dlprof', cellId));
  }

  /** Searches thread settings for a cell, or for the selected one if there is no such cell. */
  tune(cellId: string | null): void {
    const exists = this.panel.content.widgets.some(({ model }) => model.id === cellId);
    reportFailure(this.runUnder('dltune', exists ? cellId : null));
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

  private async runUnder(magic: Magic, cellId: string | null): Promise<void> {
    const { content, sessionContext } = this.panel;
    const cell = cellId === null ? content.activeCell : this.find(cellId);
    if (cell?.model.type !== 'code' || !cell.model.sharedModel.getSource().trim()) {
      throw new Error(
        `Select a cell with code in it to ${magic === 'dltune' ? 'tune' : 'profile'}.`,
      );
    }
    await sessionContext.ready;
    await this.link.connect();
    if (!['ready', 'connecting'].includes(this.link.status)) {
      throw new Error(explain(this.link).join('. '));
    }
    // Not awaited: the shell handles messages in order, so a busy kernel can queue both.
    const arm = (armed: boolean) =>
      this.link.request({ type: 'arm', cell: cell.model.id, armed, magic });
    reportFailure(arm(true));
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
