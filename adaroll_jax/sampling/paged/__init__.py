"""The built-in engine, whose cache is kept in pages."""
