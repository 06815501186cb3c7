"""From a data set as it is published to documents of token ids: files, then records, rows and documents."""
