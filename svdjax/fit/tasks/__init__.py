"""Multi-label classification and regression, on one ridge factorisation that all outputs share."""
