"""What a leaderboard must say of heads that an earlier release fitted."""

from dare_domainbed.store.records import Record


def faults_of(record: Record) -> list[str]:
    """Say what is wrong with such a head, in words that follow "3 selected head(s)"."""
    faults = []
    if record.legacy.saw_recent_inputs:
        faults.append(
            "saw only the last batches and not every row, which understates them (run them anew)"
        )
    if record.legacy.inputs_had_changed:
        faults.append("come from data or weights that changed after training")
    if record.legacy.ignored_class_balanced:
        faults.append("ignored class_balanced (`fit-heads` fits them anew)")
    return faults
