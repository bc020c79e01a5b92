"""One module per op: its public function, schema, fake kernel and gradient."""
