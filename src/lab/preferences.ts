import { Signal } from '@lumino/signaling';

export interface PreferenceValues {
  historySize: number;
  tableRows: number;
  followNewest: boolean;
  dark: boolean;
}

/** The user's settings and Lab's theme, as one thing to follow. */
export class Preferences {
  readonly changed = new Signal<this, void>(this);
  values: PreferenceValues = { historySize: 20, tableRows: 25, followNewest: true, dark: false };

  update(values: Partial<PreferenceValues>): void {
    const next = { ...this.values, ...values };
    if (JSON.stringify(next) !== JSON.stringify(this.values)) {
      this.values = next;
      this.changed.emit();
    }
  }
}
