"""The symbolic interpreter: its loop, its values, its view of the heap, and the recorder of torch calls."""
