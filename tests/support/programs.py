"""Watching or changing the programs that the runner calls."""

from kimi_k3.offload.machine.compiled import calling


def altering(name, altered):
    """Call `altered(jitted, *arguments)` in the place of each program of that name."""

    def call(program, *arguments, **keywords):
        if program.name == name:
            return altered(program.jitted, *arguments, **keywords)
        return program.jitted(*arguments, **keywords)

    return calling(call)


def watching(see):
    """Call `see(program, *arguments)` before each program."""

    def call(program, *arguments, **keywords):
        see(program, *arguments, **keywords)
        return program.jitted(*arguments, **keywords)

    return calling(call)


def names_of_programs(names):
    """Add each program's name to the list as it is called."""
    return watching(lambda program, *_, **__: names.append(program.name))


def compilations(traced):
    """Add each distinct program to the set, as its name and the identity of its trace."""

    def see(program, *arguments, **keywords):
        traced.add((program.name, program.jitted.trace(*arguments, **keywords).jaxpr))

    return watching(see)
