"""Other tools' files: verbose logs and traces in; CSV, benchdnn and Chrome traces out."""
