"""From bytecode to a graph of torch calls, with its guards, side effects and continuations."""
