"""One reader per annotation format. Each gives the boxes as the files state them."""
