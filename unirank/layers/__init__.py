"""Building blocks shared by the models.

Docstrings and comments here and in `unirank.models` write shapes with these letters:

    B  samples in the batch              D  token width
    L  history length, in slots          T  tokens per sample
    E  unique history events in a batch  K  tasks
    W  unique windows in a batch         H  attention heads
    U  request width                     d  head width, D / H
    I  event width                       Q  queries
    C  any input width                   N  rows of a sequence, or keys
    O  any output width                  R  rows of a packed sequence or of a table

A window is one sample's history: L slots that index the batch's events. A slot is valid unless it is padding.
Masks are true for valid slots and for the keys that a query may attend to.
"""
