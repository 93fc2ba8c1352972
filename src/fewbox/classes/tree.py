def tree_for(path, classes):
    raise NotImplementedError
