import { type Kernel, KernelMessage } from '@jupyterlab/services';
import { PromiseDelegate, UUID } from '@lumino/coreutils';
import { type KernelMessage as Incoming, PROTOCOL, type Request, TARGET } from '../protocol';

export type Refusal = { status: 'missing' | 'mismatch' | 'failed' | 'aborted'; detail: string };

export interface Reply {
  value: unknown;
  buffer?: ArrayBuffer | ArrayBufferView;
}

const CONNECT = "__import__('importlib').import_module('dlprof_jupyter.notebook.bridge').connect()";

/** Loads the kernel's end, leaving no trace in its history or namespace. Null means success. */
export async function loadBridge(kernel: Kernel.IKernelConnection): Promise<Refusal | null> {
  const { content } = await kernel.requestExecute({
    code: '',
    silent: true,
    store_history: false,
    stop_on_error: false,
    user_expressions: { bridge: CONNECT },
  }).done;
  if (content.status !== 'ok') {
    return { status: 'aborted', detail: '' };
  }
  const result = content.user_expressions.bridge as
    { ename?: string; evalue?: string; data?: Record<string, string> } | undefined;
  const protocol = result?.data?.['text/plain'];
  if (protocol !== undefined) {
    return Number(protocol) === PROTOCOL ? null : { status: 'mismatch', detail: '' };
  }
  const detail = result?.evalue ?? 'The kernel gave no answer.';
  if (/^No module named 'dlprof_jupyter'$|'dlprof_jupyter' is not a package/.test(detail)) {
    return { status: 'missing', detail };
  }
  const otherLayout = /No module named 'dlprof_jupyter\.|no attribute 'connect'/.test(detail);
  return { status: otherLayout ? 'mismatch' : 'failed', detail };
}

/**
 * A comm, spoken in raw messages. Lab's own comm objects may be routed to a subshell, and belong
 * to only one of the notebooks that share a kernel; these always reach the main shell, in order
 * with the cells.
 */
export class Channel {
  private readonly id = UUID.uuid4();
  private readonly waiting = new Map<number, PromiseDelegate<Reply>>();
  private requests = 0;
  private closed = false;

  constructor(
    private readonly kernel: Kernel.IKernelConnection,
    private readonly onPush: (message: Incoming) => void,
  ) {
    kernel.iopubMessage.connect(this.receive);
    this.send('comm_open', { target_name: TARGET, data: {} });
  }

  /** `onOutput` gets what the kernel prints while it works on the request. */
  request(request: Request, onOutput?: (text: string) => void): Promise<Reply> {
    const reply = new PromiseDelegate<Reply>();
    if (this.closed) {
      reply.reject(new Error('The kernel went away.'));
    } else {
      this.waiting.set(++this.requests, reply);
      this.send('comm_msg', { data: { ...request, id: this.requests } }, onOutput);
    }
    return reply.promise;
  }

  close(kernelLives: boolean): void {
    this.closed = true;
    this.kernel.iopubMessage.disconnect(this.receive);
    if (kernelLives) {
      this.send('comm_close', { data: {} });
    }
    this.waiting.forEach((reply) => reply.reject(new Error('The kernel went away.')));
    this.waiting.clear();
  }

  private send(
    msgType: 'comm_open' | 'comm_msg' | 'comm_close',
    content: object,
    onOutput?: (text: string) => void,
  ): void {
    if (this.kernel.isDisposed || this.kernel.status === 'dead') {
      return;
    }
    const message = KernelMessage.createMessage<KernelMessage.ICommMsgMsg<'shell'>>({
      msgType: msgType as 'comm_msg',
      channel: 'shell',
      session: this.kernel.clientId,
      username: this.kernel.username,
      content: { comm_id: this.id, data: {}, ...content },
    });
    const future = this.kernel.sendShellMessage(message, false, true);
    future.onIOPub = (output) => {
      if (KernelMessage.isStreamMsg(output)) {
        onOutput?.(output.content.text);
      }
    };
    // A restart rejects the future; `close` is what tells the callers.
    future.done.catch(() => undefined);
  }

  private readonly receive = (_: unknown, message: KernelMessage.IIOPubMessage): void => {
    if (!KernelMessage.isCommMsgMsg(message) || message.content.comm_id !== this.id) {
      return;
    }
    const data = message.content.data as unknown as Incoming;
    if (data.type !== 'reply') {
      this.onPush(data);
      return;
    }
    const reply = this.waiting.get(data.id);
    this.waiting.delete(data.id);
    if (data.error === undefined) {
      reply?.resolve({ value: data.value, buffer: message.buffers?.[0] });
    } else {
      reply?.reject(new Error(data.error));
    }
  };
}
