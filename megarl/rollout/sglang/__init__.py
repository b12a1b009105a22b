"""SGLang, unpatched. The only package that imports it."""
