import { LabIcon } from '@jupyterlab/ui-components';

export const gaugeIcon = new LabIcon({
  name: 'dlprof-jupyter:gauge',
  svgstr: `<svg xmlns="http://www.w3.org/2000/svg" width="16" viewBox="0 0 24 24">
    <g class="jp-icon3" stroke="#616161" stroke-width="2.2" stroke-linecap="round">
      <path fill="none" d="M4.2 19a9.5 9.5 0 1 1 15.6 0M12 14l4.5-5.5"/>
    </g>
    <circle class="jp-icon3" fill="#616161" cx="12" cy="14" r="2.2"/>
  </svg>`,
});
