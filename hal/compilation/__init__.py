"""Turns a `CompileRequest` into a `Build`: a manifest and a directory. It loads nothing."""
