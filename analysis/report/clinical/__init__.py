"""The parts of the report that a medical paper needs: tables, figures, sections, and paragraphs to edit."""
