from fewbox.methods.supervised import SUPERVISED as AUTO
