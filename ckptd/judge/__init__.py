"""Taking a save from a listing to a published verdict."""
