"""bertsmith audit: rank a file's rows by how likely their label is wrong."""

from bertsmith.api.verb import verb
from bertsmith.auditing import pipeline
from bertsmith.auditing.review import Review, SourceRows
from bertsmith.data.examples import read_examples
from bertsmith.inference.writers import WRITERS, check_out_path
from bertsmith.options import AuditOptions
from bertsmith.results import AuditResult


@verb(AuditOptions)
def audit(options: AuditOptions) -> AuditResult:
    out = check_out_path(options.out, options, WRITERS)
    source = SourceRows(keep_cells=True)
    review = Review(read_examples(options.data, options, watch=source.watch), source)
    review.check_fits(out)
    return pipeline.audit(review, out, options)
