"""The batches on which SGLang's own modules and our hooks are compared before serving."""
