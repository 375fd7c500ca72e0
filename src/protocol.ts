/** The messages between the panel and the kernel. `notebook/messages.py` is the other half. */

export const PROTOCOL = 4;
export const TARGET = 'dlprof-jupyter';

/** What to sort by, and what to show. */
export type Cell = [number | string | null, string];

export interface Row {
  cells: Cell[];
  children?: Row[];
}

export interface Column {
  title: string;
  numeric: boolean;
  essential: boolean;
}

export interface TableBlock {
  type: 'table';
  title: string;
  caption: string;
  columns: Column[];
  rows: Row[];
}

export interface ChartBlock {
  type: 'chart';
  title: string;
  caption: string;
  plot: unknown;
  legend: [name: string, colour: string][];
  full_width: boolean;
}

export type Block =
  | { type: 'text'; text: string; tone: 'verdict' | 'note' | 'warning' }
  | { type: 'figures'; title: string; figures: { label: string; value: string; hint: string }[] }
  | { type: 'choice'; label: string; options: [number, string][]; selected: number }
  | { type: 'heading'; text: string }
  | { type: 'code'; code: string }
  | { type: 'link'; label: string; view: string; choice: number | null }
  | { type: 'action'; label: string; action: string }
  | ChartBlock
  | TableBlock;

/** The time of one line of a profiled cell. */
export interface LineHeat {
  line: number;
  /** How the line began when it ran, without its indentation. */
  code: string;
  share: number;
  label: string;
  detail: string;
}

export interface ProfileEntry {
  id: number;
  name: string;
  prompt: number | null;
  cell: string | null;
  /** Whether that cell records by itself, so that it is run again without the magic. */
  records: boolean;
  summary: string;
  views: [id: string, title: string][];
  /** Rises when the views change. No two profiles or reports of a kernel share one. */
  revision: number;
  /** The predicted step time for each thread count, from one up. */
  previews: string[];
  heat: LineHeat[];
}

export interface ReportEntry {
  kind: string;
  title: string;
  revision: number;
  /** Whether a new one leaves the selected tab alone. */
  quiet: boolean;
}

export interface ThreadState {
  intra: number | null;
  /** The operator scheduler's pools. */
  inter: number | null;
  /** torch's own pool, which is set once per process. */
  torch_inter: number | null;
  usable_cores: number;
  slider_max: number;
  summary: string;
  warnings: string[];
}

export interface KernelState {
  /** Names this kernel until it ends or restarts. */
  token: string;
  threads: ThreadState;
  profiles: ProfileEntry[];
  reports: ReportEntry[];
}

export interface BokehReply {
  version: string;
  /** Null if the panel said that it has this version. */
  script: string | null;
  rehearsal: unknown[];
}

export type ExportFormat = 'profile' | 'html' | 'csv' | 'chrome' | 'benchdnn';

export interface ThreadChange {
  intra?: number;
  inter?: number;
  reset?: boolean;
}

export type Request =
  | { type: 'watch'; visible: boolean; dark: boolean; history_size: number }
  | { type: 'bokeh'; known_version: string | null }
  | { type: 'view'; profile: number; view: string; dark: boolean; choice: number | null }
  | { type: 'report'; kind: string; dark: boolean; choice: number | null }
  | { type: 'act'; profile: number | null; action: string }
  | { type: 'compare'; a: number; b: number; dark: boolean }
  | { type: 'export'; profile: number; format: ExportFormat }
  | { type: 'rename'; profile: number; name: string }
  | { type: 'open'; path: string }
  | ({ type: 'threads' } & ThreadChange)
  | { type: 'arm'; cell: string; armed: boolean }
  | { type: 'tune'; source: string };

export type KernelMessage =
  | ({ type: 'state' } & KernelState)
  | { type: 'blocks'; view: string; revision: number; dark: boolean; blocks: Block[] }
  | { type: 'reply'; id: number; value?: unknown; error?: string };
