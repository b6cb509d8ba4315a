"""The pipeline, the search trees and the branching rules."""
