"""Secure aggregation: the coordinator learns the sum of the sites' results, and none of them.

A site joins a run once. Each sum then takes three steps, which any of its workers can repeat:

1. It computes a result, keeps it, and returns a receipt.
2. Given the cohort's receipts, it uploads its result under a self mask and a mask for each other
   member, and Shamir shares of the self mask's key in an envelope for each site.
3. It opens the envelopes of one cohort for that slot, and of no other. A quorum's shares remove
   the self masks, and the others cancel.

    primitives   keys, masks, shares and envelopes
    charter      what sites agree to, and what they check of a cohort
    encoding     tensors and figures as whole numbers
    figures      which losses, scores and statistics are summed, and how they are read back
    site         a site's steps, and the records that make each repeatable
    opening      the coordinator's arithmetic

docs/secure-aggregation.md says what this does and does not protect.
"""
