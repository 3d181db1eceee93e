"""Exception and warning classes, for callers that handle one cause. Other errors are built-in."""


class OptionError(ValueError):
    """An error that an option resolves. The command line names its flag in place of the keyword.

    Attributes:
        template: The message, with `{option}` where the option is named.
        flag: The option on the command line.
    """

    def __init__(self, template: str, keyword: str = "", flag: str = "") -> None:
        super().__init__(template.replace("{option}", keyword))
        self.template, self.flag = template, flag

    def format_for_cli(self) -> str:
        """Returns the message with the command line's flag."""
        return self.template.replace("{option}", self.flag)


class NoSignalWarning(UserWarning):
    """The features do not predict held-out labels better than chance."""


class BlankInputWarning(UserWarning):
    """Some texts are empty or some images are unreadable, so their rows are left out."""


class MultilabelWarning(UserWarning):
    """A matrix of candidates looks like several true tags a row."""


class LeakageWarning(UserWarning):
    """Supplied probabilities seem to be in-sample."""
