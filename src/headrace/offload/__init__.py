"""Where weights live and how they move: file, link, ring and card cache."""
