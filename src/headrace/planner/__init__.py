"""What goes where on the card: pure arithmetic on sizes."""
