"""Every change that we make to SGLang's own code. Check these first on a new SGLang."""
