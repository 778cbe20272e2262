"""Kernels of the t-SNE gradient. Positions have shape (n_axes, n_points), with n_axes ≥ 2, padded to whole SIMD tiles.

Repulsion uses the Barnes-Hut approximation (1986), as in van der Maaten (2014), for one tile of points at a time.
The tree is implicit: in Hilbert order, a leaf is a range of points, and an inner node a range of four nodes.
"""

import numpy as np

from patchfold.landmark.numerics import simd as simd
from patchfold.landmark.numerics.jit import kernel
from patchfold.landmark.numerics.simd import LANES

LEAF_SIZE, BRANCHING_FACTOR = 8, 4
#: The number of low bits of a Hilbert key that hold the point's index.
INDEX_BITS = 22
#: The coordinate of padding points, far enough away to exert no repulsion.
PADDING_COORDINATE = 1e15


@kernel
def compute_hilbert_keys(grid: np.ndarray, n_bits: int, keys: np.ndarray) -> None:
    """Fill `keys` with each point's Hilbert index (Skilling, 2004) in the high bits and its own index in the low bits.

    `grid` holds integer coordinates of shape (n_axes, n_points), and is overwritten.
    """
    d, n_points = grid.shape
    for bit in range(n_bits - 1, 0, -1):
        low_mask = np.int32((1 << bit) - 1)
        for i in range(n_points):
            grid[0, i] ^= low_mask & -(grid[0, i] >> bit & 1)
        for axis in range(1, d):
            for i in range(n_points):
                is_set = -(grid[axis, i] >> bit & 1)
                swapped = (grid[0, i] ^ grid[axis, i]) & low_mask & ~is_set
                grid[0, i] ^= swapped | (low_mask & is_set)
                grid[axis, i] ^= swapped
    for bit in range(n_bits - 1, -1, -1):
        for axis in range(d):
            for i in range(n_points):
                keys[i] = keys[i] << 1 | ((keys[i] ^ grid[axis, i] >> bit) & 1)
    for i in range(n_points):
        keys[i] = keys[i] << INDEX_BITS | i


@kernel
def build_tree(
    positions: np.ndarray,
    order: np.ndarray,
    level_offsets: np.ndarray,
    sorted_positions: np.ndarray,
    nodes: np.ndarray,
) -> None:
    """Fill `sorted_positions` in `order`, and each row of `nodes` with the node's centroid, variance and point count.

    The nodes of level l, leaves first, are `nodes[level_offsets[l]:level_offsets[l + 1]]`.
    """
    d, n_points = len(positions), len(order)
    for axis in range(d):
        for i in range(n_points):
            sorted_positions[axis, i] = positions[axis, np.uint32(order[i])]
    for leaf in range(level_offsets[1]):
        first_point, stop = (
            np.uint32(leaf * LEAF_SIZE),
            np.uint32(min(leaf * LEAF_SIZE + LEAF_SIZE, n_points)),
        )
        weight, sum_of_squares = np.float32(1) / np.float32(stop - first_point), np.float32(0)
        for axis in range(d):
            mean = np.float32(0)
            for i in range(first_point, stop):
                mean += sorted_positions[axis, i] * weight
            for i in range(first_point, stop):
                sum_of_squares += (sorted_positions[axis, i] - mean) * (sorted_positions[axis, i] - mean)
            nodes[leaf, axis] = mean
        nodes[leaf, d], nodes[leaf, d + 1] = sum_of_squares * weight, stop - first_point
    for level in range(1, len(level_offsets) - 1):
        for node in range(level_offsets[level], level_offsets[level + 1]):
            first_child = level_offsets[level - 1] + (node - level_offsets[level]) * BRANCHING_FACTOR
            children = range(first_child, min(first_child + BRANCHING_FACTOR, level_offsets[level]))
            count = np.float32(0)
            sum_of_squares = np.float32(0)
            for child in children:
                count += nodes[child, d + 1]
                sum_of_squares += nodes[child, d + 1] * nodes[child, d]
            for axis in range(d):
                mean = np.float32(0)
                for child in children:
                    mean += nodes[child, d + 1] * nodes[child, axis] / count
                for child in children:
                    sum_of_squares += (
                        nodes[child, d + 1] * (nodes[child, axis] - mean) * (nodes[child, axis] - mean)
                    )
                nodes[node, axis] = mean
            nodes[node, d], nodes[node, d + 1] = sum_of_squares / count, count


@kernel
def compute_repulsion(
    sorted_positions: np.ndarray,
    order: np.ndarray,
    level_offsets: np.ndarray,
    nodes: np.ndarray,
    opening_threshold: np.float32,
    tiles: np.ndarray,
    repulsion: np.ndarray,
    tile_kernel_sums: np.ndarray,
) -> None:
    """Fill `repulsion` with Σⱼ wᵢⱼ^(ν+1) (yᵢ − yⱼ) and `tile_kernel_sums` with Σ wᵢⱼ^ν, where w = 1/(1 + r²).

    A node approximates its points if its variance times `opening_threshold` is below 1 + r² in every lane.
    """
    (d, stride), n_points = sorted_positions.shape, len(order)
    zero, one = simd.splat(np.float32(0)), simd.splat(np.float32(1))
    forces, stack = (
        np.empty(d * LANES, np.float32),
        np.empty((BRANCHING_FACTOR * len(level_offsets), 2), np.int64),
    )
    for tile in tiles:
        start = tile * LANES
        # The first two axes stay in registers.
        x, y = simd.load(sorted_positions, start), simd.load(sorted_positions, stride + start)
        kernel_sums = force_x = force_y = zero
        for axis in range(2, d):
            simd.store(forces, axis * LANES, zero)
        stack[0, 0], stack[0, 1], depth = len(level_offsets) - 1, 0, 1
        while depth:
            depth -= 1
            level, node = int(stack[depth, 0]), int(stack[depth, 1])
            if level:
                level_start = level_offsets[level - 1]
                for child in range(
                    node * BRANCHING_FACTOR,
                    min(node * BRANCHING_FACTOR + BRANCHING_FACTOR, level_offsets[level] - level_start),
                ):
                    offset = (level_start + child) * (d + 2)
                    dx, dy = x - simd.broadcast(nodes, offset), y - simd.broadcast(nodes, offset + 1)
                    denominator = simd.multiply_add(dx, dx, simd.multiply_add(dy, dy, one))
                    for axis in range(2, d):
                        delta = simd.load(sorted_positions, axis * stride + start) - simd.broadcast(
                            nodes, offset + axis
                        )
                        denominator = simd.multiply_add(delta, delta, denominator)
                    is_far = simd.all_less(
                        simd.broadcast(nodes, offset + d) * simd.splat(opening_threshold), denominator
                    )
                    stack[np.uint64(depth), 0], stack[np.uint64(depth), 1] = level - 1, child
                    depth += 1 - is_far
                    w = one / denominator
                    kernel_value = w * simd.broadcast(nodes, offset + d + 1) * simd.splat(np.float32(is_far))
                    if d > 2:
                        kernel_value = kernel_value * w
                    kernel_sums, strength = kernel_sums + kernel_value, kernel_value * w
                    force_x = simd.multiply_add(strength, dx, force_x)
                    force_y = simd.multiply_add(strength, dy, force_y)
                    for axis in range(2, d):
                        delta = simd.load(sorted_positions, axis * stride + start) - simd.broadcast(
                            nodes, offset + axis
                        )
                        simd.store(
                            forces,
                            axis * LANES,
                            simd.multiply_add(strength, delta, simd.load(forces, axis * LANES)),
                        )
                continue
            for j in range(node * LEAF_SIZE, min(node * LEAF_SIZE + LEAF_SIZE, n_points)):
                dx = x - simd.broadcast(sorted_positions, j)
                dy = y - simd.broadcast(sorted_positions, stride + j)
                denominator = simd.multiply_add(dx, dx, simd.multiply_add(dy, dy, one))
                for axis in range(2, d):
                    delta = simd.load(sorted_positions, axis * stride + start) - simd.broadcast(
                        sorted_positions, axis * stride + j
                    )
                    denominator = simd.multiply_add(delta, delta, denominator)
                w = one / denominator
                kernel_value = w * w if d > 2 else w
                kernel_sums, strength = kernel_sums + kernel_value, kernel_value * w
                force_x = simd.multiply_add(strength, dx, force_x)
                force_y = simd.multiply_add(strength, dy, force_y)
                for axis in range(2, d):
                    delta = simd.load(sorted_positions, axis * stride + start) - simd.broadcast(
                        sorted_positions, axis * stride + j
                    )
                    simd.store(
                        forces,
                        axis * LANES,
                        simd.multiply_add(strength, delta, simd.load(forces, axis * LANES)),
                    )
        simd.store(forces, 0, force_x)
        simd.store(forces, LANES, force_y)
        n_valid_lanes = min(LANES, n_points - start)
        tile_kernel_sums[tile] = simd.reduce_sum(kernel_sums) - n_valid_lanes  # exclude the terms with i = j
        for axis in range(d):
            for lane in range(n_valid_lanes):
                repulsion[axis, np.uint32(order[start + lane])] = forces[axis * LANES + lane]


@kernel
def compute_attraction(
    positions: np.ndarray,
    indptr: np.ndarray,
    indices: np.ndarray,
    affinities: np.ndarray,
    tiles: np.ndarray,
    attraction: np.ndarray,
) -> None:
    """Fill `attraction` with Σⱼ pᵢⱼ wᵢⱼ (yᵢ − yⱼ) for the points of `tiles`, given P in CSR form."""
    d = len(positions)
    for tile in tiles:
        for i in range(tile * LANES, min(tile * LANES + LANES, len(indptr) - 1)):
            x, y, force_x, force_y = positions[0, i], positions[1, i], np.float32(0), np.float32(0)
            for axis in range(2, d):
                attraction[axis, i] = 0
            for edge in range(indptr[i], indptr[i + 1]):
                j = indices[edge]
                dx, dy = x - positions[0, j], y - positions[1, j]
                denominator = np.float32(1) + dx * dx + dy * dy
                for axis in range(2, d):
                    denominator += (positions[axis, i] - positions[axis, j]) * (
                        positions[axis, i] - positions[axis, j]
                    )
                strength = affinities[edge] / denominator
                force_x, force_y = force_x + strength * dx, force_y + strength * dy
                for axis in range(2, d):
                    attraction[axis, i] += strength * (positions[axis, i] - positions[axis, j])
            attraction[0, i], attraction[1, i] = force_x, force_y


@kernel
def apply_gradient_step(
    positions: np.ndarray,
    velocity: np.ndarray,
    gains: np.ndarray,
    movable_mask: np.ndarray,
    attraction: np.ndarray,
    repulsion: np.ndarray,
    anchors: np.ndarray,
    constants: np.ndarray,
) -> None:
    """Update `positions` where `movable_mask` is 1, with momentum and Jacobs's adaptive gains.

    The gradient is attraction − repulsion_scale·repulsion + strength·o/√(|o|² + smoothing²), where
    o = positions − anchor_scale·anchors.
    """
    d, stride = positions.shape
    repulsion_scale = simd.broadcast(constants, 0)
    strength = simd.broadcast(constants, 1)
    smoothing = simd.broadcast(constants, 2)
    anchor_scale = simd.broadcast(constants, 3)
    momentum = simd.broadcast(constants, 4)
    max_step = simd.broadcast(constants, 5)
    zero = simd.splat(np.float32(0))
    gain_increment = simd.splat(np.float32(0.2))
    gain_decay = simd.splat(np.float32(0.8))
    for start in range(0, stride, LANES):
        squared_norm = smoothing * smoothing
        for index in range(start, d * stride, stride):
            offset = simd.load(positions, index) - anchor_scale * simd.load(anchors, index)
            squared_norm = simd.multiply_add(offset, offset, squared_norm)
        penalty_scale = strength / simd.sqrt(squared_norm)
        for index in range(start, d * stride, stride):
            position = simd.load(positions, index)
            gain = simd.load(gains, index)
            step = simd.load(velocity, index)
            gradient = simd.load(attraction, index) - repulsion_scale * simd.load(repulsion, index)
            gradient = simd.multiply_add(
                penalty_scale, position - anchor_scale * simd.load(anchors, index), gradient
            )
            gain = simd.where_less(
                gradient * step,
                zero,
                gain + gain_increment,
                simd.maximum(gain * gain_decay, gain_increment * gain_increment),
            )
            step = simd.minimum(simd.maximum(momentum * step - gain * gradient, zero - max_step), max_step)
            simd.store(gains, index, gain)
            simd.store(velocity, index, step)
            simd.store(positions, index, simd.multiply_add(step, simd.load(movable_mask, start), position))
