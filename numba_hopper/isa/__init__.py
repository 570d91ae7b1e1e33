"""Instruction declarations, operand constraints and hardware limits. Plain Python.

A back end describes a call's `arguments`. `Instruction.bind` checks them against the operand `kinds` in the
declaration's signature and runs its body, which returns one of the instruction's `forms`.
"""
