import js from '@eslint/js';
import typescript from 'typescript-eslint';

export default typescript.config(
  // The Python package holds build output, and callback bodies whose arguments come from Bokeh.
  { ignores: ['lib', 'dist', '.venv', 'dlprof_jupyter'] },
  js.configs.recommended,
  {
    files: ['**/*.ts'],
    extends: [typescript.configs.recommendedTypeChecked],
    languageOptions: { parserOptions: { project: 'tests/frontend/tsconfig.json' } },
  },
);
