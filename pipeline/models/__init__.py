"""From an architecture to a plain `nn.Module`, and the weight bank that children share."""
