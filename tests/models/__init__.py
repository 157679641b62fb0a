"""Model tests.

The reference equations write matrices as capitals: S for history rows, Z for feature tokens, X for a layer's rows,
Y for normalized rows and A for attention output. Sizes use the letters of `unirank.layers`.
"""
