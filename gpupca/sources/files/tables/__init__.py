"""What the readers of text tables and workbooks share: cells, layout detection and row validation."""
