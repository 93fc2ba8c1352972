from fewbox.classes.space import ClassSpace


def class_space(names, tree):
    return ClassSpace(names)
